// Builds elements. A string always becomes a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Leaves equal text alone: a rewrite would drop the reader's selection and be announced again.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setChildren(node, children) {
  const same = children.length === node.children.length && children.every((c, i) => c.isEqualNode(node.children[i]));
  if (!same) node.replaceChildren(...children);
}

export const term = (name, value) => element("div", {}, element("dt", {}, name), element("dd", {}, value));

export function coloured(node, colour) {
  node.style.setProperty("--colour", colour);
  return node;
}

export function fillBar(bar, parts) {
  const total = parts.reduce((sum, part) => sum + part.size, 0);
  const spans = parts.filter((part) => part.size > 0).map(({ name, size, colour }) => {
    const span = coloured(element("span", { title: name }), colour);
    span.style.width = `${(100 * size) / total}%`;
    return span;
  });
  setChildren(bar, spans);
}
