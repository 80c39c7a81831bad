"""The families that are tables of cases."""

from .harness import Bench, Case, Job, Random


def streaming(bench: Bench) -> list[Job]:
    power = 27 if bench.full_size else 24 if bench.on_gpu else 22
    count, length = 1 << power, f"2^{power}"
    frames = max(count >> 22, 1)
    cases = _streaming_cases(count, length, (frames, 1080, 1920), ladder=bench.on_gpu)
    if not bench.quick:
        cases += _streaming_cases(count - 3, f"{length}-3", (frames - 1 | 1, 1079, 1919), ladder=False)
        matrix, square = (count >> 13, 4096), (1 << power // 2,) * 2
        cases += [
            Case(f"add float32 {length}, one input misaligned", "add", (Random((count,), offset=1), Random((count,)))),
            Case(f"add bfloat16 {matrix} + (4096,)", "add", (Random(matrix, "bfloat16"), Random((4096,), "bfloat16"))),
            Case(
                f"add float32 {square}, one input transposed", "add", (Random(square), Random(square, transposed=True))
            ),
        ]
    return [bench.job(case) for case in cases]


def _streaming_cases(count: int, length: str, pixels: tuple[int, ...], *, ladder: bool) -> list[Case]:
    single, half = Random((count,)), Random((count,), "float16")
    return [
        Case(f"mul by a scalar float32 {length}", "mul", (single, 2.5), ladder),
        Case(f"add float32 {length}", "add", (single, single), ladder),
        Case(f"add float16 {length}", "add", (half, half), ladder),
        Case(f"saxpy float32 {length}", "saxpy", (2.5, single, single), ladder),
        Case(f"astype float32 to bfloat16 {length}", "astype", (single, "bfloat16"), ladder),
        Case(f"blur1d float32 {length}", "blur1d", (single,), ladder),
        Case(f"rgb_to_gray uint8 {pixels}", "rgb_to_gray", (Random((*pixels, 3), "uint8"),), ladder),
    ]


def overhead(bench: Bench) -> list[Job]:
    args = (Random((256, 256)),) * 2
    return [
        bench.job(Case("add float32 (256, 256) with out=", "add", args, per_call=True)),
        bench.job(Case("add float32 (256, 256) with a new result", "add", args, out=False, per_call=True)),
    ]
