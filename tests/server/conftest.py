import pytest
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from server.startup.hub import fetch_model
from server.startup.tokenizer_files import load_tokenizer
from server.text.tokenizer import Tokenizer
from tests.e2e.live import MODEL


def sentencepiece_style(legacy):
    """Built as Llama 2's is. A legacy one pads every piece of text between control tokens, the other only the first."""
    from transformers import PreTrainedTokenizerFast

    # The last merges can build "<s>" out of ordinary pieces.
    merges = [("▁", "h"), ("▁h", "i"), ("▁", "<"), ("s", ">"), ("<", "s>")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
    pieces += [left + right for left, right in merges[:-1]]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "[INST]", "[/INST]"])
    backend.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    pretrained = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    pretrained.chat_template = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    return Tokenizer(pretrained)


@pytest.fixture(scope="session")
def byte_level():
    return load_tokenizer(fetch_model(MODEL, weights=True))


@pytest.fixture(scope="session", params=[False, True], ids=["metaspace", "legacy"])
def sentencepiece(request):
    return sentencepiece_style(legacy=request.param)


@pytest.fixture(scope="session", params=["byte-level", "metaspace", "legacy"])
def tokenizer(request, byte_level):
    return byte_level if request.param == "byte-level" else sentencepiece_style(legacy=request.param == "legacy")
