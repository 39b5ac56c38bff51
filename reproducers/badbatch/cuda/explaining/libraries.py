"""The usual causes of an illegal memory access, by the code that a traceback ends in."""

import re
from dataclasses import dataclass

from badbatch.cuda.log import Frame


@dataclass(frozen=True)
class Library:
    pattern: str  # for a frame's file, function and line of code
    name: str
    causes: str


# The first that matches counts, so a library stands before those that it is built on.
LIBRARIES = (
    Library(
        r"(flash_attn|xformers|flashinfer).*(varlen|seqlen)|varlen_attn",
        "packed attention",
        "The cumulative lengths must ascend and end at the token count, and no sequence may be "
        "longer than the stated maximum. Position ids that do not restart at 0 are a usual cause.",
    ),
    Library(
        r"flash_attn|xformers|flashinfer|fmha|flash_(fwd|bwd)",
        "a fused attention kernel",
        "Look for an empty sequence, a cache length or page past its table, or a tensor of more "
        "than 2^31 elements.",
    ),
    Library(
        r"torchinductor|_inductor",
        "a kernel that torch.compile generated",
        "An index may be out of range, or the compiler may be at fault. A replay tells which, by "
        "running the step eagerly first.",
    ),
    Library(
        r"(liger|unsloth|triton|fused).*(cross_entropy|loss)",
        "a fused loss",
        "It reads the logit of each label unchecked. Look for a label past the vocabulary, a "
        "marker other than `ignore_index`, or more than 2^31 logits.",
    ),
    Library(
        r"moe|grouped_(ge)?mm|megablocks",
        "a mixture of experts",
        "Look for an expert number past the last expert, offsets that do not ascend, or NaN in the "
        "router.",
    ),
    Library(
        r"triton|liger_kernel|mamba_ssm",
        "a Triton kernel",
        "Look for a load or store without a mask, an index that is read from a tensor, a tensor "
        "that is not contiguous, or offsets past 2^31.",
    ),
    Library(
        r"fbgemm|torchrec",
        "an embedding kernel of FBGEMM",
        "Look for an id past its table, or lengths that do not add up to the number of ids.",
    ),
    Library(
        r"roi_(align|pool)",
        "a region operator",
        "The first column of the boxes must number an image of the batch.",
    ),
    Library(
        r"torch_(scatter|sparse|cluster)|sparse|segment_reduce",
        "a sparse or segment operator",
        "It trusts its indices and offsets. Look for one past the declared size.",
    ),
)


def library_of(frame: Frame) -> Library | None:
    text = f"{frame.file} {frame.function} {frame.code}"
    return next((each for each in LIBRARIES if re.search(each.pattern, text, re.IGNORECASE)), None)


def package_of(frame: Frame) -> str | None:
    found = re.search(r"-packages[/\\](\w+)", frame.file)
    return found[1] if found else None


def callee_of(frame: Frame) -> str | None:
    """Returns what the frame's line calls or launches: `ext.forward`, or `kernel` of `kernel[`."""
    found = re.search(r"([A-Za-z_][\w.]*)(?:\[.*\])?\(", frame.code[:200])
    return found[1] if found else frame.function
