"""Counts attention's shared memory, and the instructions in gated delta's loop over tokens."""

from engine.kernels.recurrence import Recurrence
from engine.models.layers.attention import Attention
from engine.models.layers.recurrent import GatedDelta
from engine.models.precision import Precision
from tests.cuda.budget.machine_code import read_machine_code
from tests.cuda.compiled import host_backend, recording
from tests.cuda.random_mixers import take_steps

_BFLOAT16 = Precision("bfloat16")
QWEN3 = Attention(heads=32, kv_heads=8, head_size=128, head_norms=True)
QWEN3_5 = Attention(heads=16, kv_heads=4, head_size=256, head_norms=True, gated=True)
GATED_DELTA = GatedDelta(
    Recurrence(delta=True, key_heads=16, value_heads=32, key_size=128, value_size=128, taps=4, norm_size=128), 1e-6
)


def mixer_launches(mixer, capability, rows, precision=_BFLOAT16):
    """Returns the launches of the mixer for a span of so many rows, without those of the matrices around it."""
    with recording(capability) as launches:
        take_steps(host_backend(capability), mixer, precision, [[(0, 0, rows)]], replay=False)
    return [launch for launch in launches if ".matrices." not in launch.kernel.__module__]


def attention_shared_bytes(mixer, capability, rows):
    [launch] = [launch for launch in mixer_launches(mixer, capability, rows) if launch.name == "attend"]
    return launch.compile().metadata.shared


def gated_delta_loop(capability):
    """Returns the instructions in the innermost loop that advances the state, which takes one token."""
    [launch] = [launch for launch in mixer_launches(GATED_DELTA, capability, 1) if launch.name == "_advance"]
    loops = read_machine_code(launch.compile()).loops
    return min(len(loop) for loop in loops if any(each.name == "SHFL" for each in loop))
