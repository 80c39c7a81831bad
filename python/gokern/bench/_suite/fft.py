"""The Fourier transforms. On a GPU every contender calls cuFFT, so what differs is the work round it."""

from .harness import Bench, Case, Job, Random, Spectrum


def _case(operation: str, *shape: int) -> Case:
    dtype = "float32" if operation == "rfft" else "complex64"
    title = f"{operation} {dtype} {'x'.join(map(str, shape))}"
    x = Spectrum(Random(shape)) if operation == "irfft" else Random(shape, dtype)
    return Case(title, operation, (x,), ladder=True, out=False)  # `out` costs torch a copy


def jobs(bench: Bench) -> list[Job]:
    rows = 32768 if bench.full_size else 64
    cases = [_case("fft", rows, 1024), _case("rfft", rows, 1024)]
    if bench.full_size:
        cases += [_case("ifft", rows, 1024), _case("irfft", rows, 1024), _case("fft", rows // 4, 1009)]
        cases += [_case("rfft", rows, 1023)]
        cases += [_case("fft2", 32, 1024, 1024), _case("fft", 8, 1024)._replace(per_call=True)]
    return [bench.job(case) for case in cases]
