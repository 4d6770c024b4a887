// Asks the server about the model that is chosen.

import { getJson } from "./api.js";
import { chosenModel } from "./options.js";

const OVERVIEW_SECONDS = 8;
const BLOCKS_SECONDS = 30;

const about = (path, choice) => (choice ? `${path}?${new URLSearchParams({ model: choice })}` : path);

// Whether an overview is of the model that is chosen now.
export const isCurrent = (overview) => overview.choice === chosenModel();

// An answer about a model that was left meanwhile is passed over.
export async function fetchOverview() {
  for (;;) {
    const choice = chosenModel();
    const overview = { ...(await getJson(about("v1/overview", choice), OVERVIEW_SECONDS)), choice };
    if (isCurrent(overview)) return overview;
  }
}

export const fetchBlocks = ({ choice }) => getJson(about("v1/overview/blocks", choice), BLOCKS_SECONDS);
