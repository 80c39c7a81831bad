"""What to add to the compiler's error, so that it names the cause."""

import re

from .extraction import FOLDER_ADVICE, Extraction

_TOOLKIT = re.compile(r"(?:cuda|cub|crt|nv)/.*|cuda_\w+\.h|cooperative_groups.*|mma\.h|cuComplex\.h|math_constants\.h")
_UNDEFINED = re.compile(r'error: (?:identifier "(\w+)" is undefined|(?:namespace|class) "[^"]*" has no member "(\w+)")')


def _of_header(header: str) -> str:
    if _TOOLKIT.fullmatch(header):
        return (
            'The CUDA headers come with pip install "cuda-toolkit[cccl,crt,cudart]==13.*", or '
            '"cuda-toolkit[cccl,cudart,nvcc]==12.*" for CUDA 12.'
        )
    if header.startswith(("cute/", "cutlass/")):
        return 'The kernels use CUTLASS. Give its include folder as options=["-I..."].'
    return FOLDER_ADVICE


def causes(error: str, extraction: Extraction | None) -> list[str]:
    """Return a sentence for each cause that the error leaves unsaid."""
    if match := re.search(r'open source file "([^"]+)"', error):
        return [_of_header(match[1])]
    if "device-side kernel launch" in error or "separate compilation mode" in error:
        return ["A kernel that launches kernels needs CUDA's device runtime, which gokern does not link."]
    if re.search(r'identifier "cuda[A-Z][a-z]\w*(?<!_t)" is undefined', error):
        return ["Device code calls CUDA's runtime, which gokern does not link."]
    if "Unresolved extern" in error:
        return ["It is defined in another file, or in CUDA's device runtime. gokern links nothing: #include that file."]
    if extraction is None:
        return []
    undefined = {first or second for first, second in _UNDEFINED.findall(error)}
    found = [
        f"Device code uses the {s.kind} {s.name} ({s.file}:{s.line}), which was left out as the host's."
        for s in extraction.skipped
        if s.kind != "include" and s.name.rpartition("::")[2] in undefined
    ]
    if library := re.search(r"error: .*\n.*\b(torch|at|c10|thrust)::", error):
        found.append(
            f"Device code uses {library[1]}::, whose headers need a host compiler. Use pointers and CUDA's types."
        )
    if extraction.missing and not found:
        found.append(f"The kernels may need {', '.join(extraction.missing)}, which cannot be found. {FOLDER_ADVICE}")
    return found
