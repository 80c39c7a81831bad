"""The command line: `python -m gokern info`, `cache` and `bench`."""

import argparse
import contextlib
import sys
from collections.abc import Sequence

from ._decoder import _filling
from ._runtime import _devices, _library
from ._runtime._errors import NoDeviceError
from .bench import _info, _suite


def _cache(args: argparse.Namespace) -> int:
    if not args.fill and (args.gpu or args.quantize or args.dtype):
        args.error("--gpu, --quantize and --dtype go with --fill")
    folder, clear, kernels = _devices.cache_folder(), args.clear, 0
    found = _library.ask("cache", folder, int(clear))
    if args.fill and not found["problem"]:
        try:
            kernels = _filling.fill_cache(args.fill, args.gpu, args.quantize, args.dtype)
        except (OSError, ValueError, NoDeviceError) as error:
            args.error(str(error))
        found = _library.ask("cache", folder, 0)
    print(f"folder   {folder}")
    print(f"entries  {found['entries']}")
    print(f"size     {found['bytes'] / 2**20:.1f} MiB of at most {found['limit'] / 2**20:.0f} MiB")
    if found["problem"]:
        print(f"cannot {'clear' if clear else 'read'} {folder}: {found['problem']}", file=sys.stderr)
        return 1
    if found["entries"] < kernels:
        print(f"cannot write the model's {kernels} kernels to {folder}", file=sys.stderr)
        return 1
    return 0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m gokern")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show what was found on this machine, and what is missing")
    cache = commands.add_parser("cache", help="show the folder of compiled kernels, and how full it is")
    cache.add_argument("--clear", action="store_true", help="first delete gokern's files in it")
    cache.add_argument("--fill", metavar="MODEL", help="compile what generating with the model in this folder needs")
    cache.add_argument("--gpu", choices=_filling.GPUS, help="for this GPU, and not this machine's")
    cache.add_argument("--quantize", help="as for Decoder.load")
    cache.add_argument("--dtype", help="as for Decoder.load")
    cache.set_defaults(error=cache.error)
    bench = commands.add_parser("bench", help="check and time the operations beside their peers")
    bench.add_argument("families", nargs="*", metavar="FAMILY", help=f"any of {', '.join(_suite.FAMILIES)}")
    bench.add_argument(
        "--only", action="append", default=[], metavar="TEXT", help="cases whose title contains it; repeatable"
    )
    bench.add_argument("--json", metavar="FILE", help="write the results there too")
    bench.add_argument("--quick", action="store_true", help="fewer and smaller cases, in a few seconds")
    bench.add_argument("--seed", type=int, help="of the family drawn; by default a new one")
    bench.set_defaults(error=bench.error)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if args.command == "info":
        print(_info.as_text(_info.gather()))
        return 0
    if args.command == "cache":
        return _cache(args)

    for family in args.families:
        if family not in _suite.FAMILIES:
            args.error(f"there is no family {family!r}; there are {', '.join(_suite.FAMILIES)}")
    with contextlib.ExitStack() as stack:
        try:  # before the run, so that a bad path does not waste it. It is emptied only once there are results.
            file = stack.enter_context(open(args.json, "a", encoding="utf-8")) if args.json else None
        except OSError as error:
            args.error(f"cannot write {args.json}: {error.strerror}")
        try:
            passed = _suite.run(args.families, only=args.only, quick=args.quick, json_file=file, seed=args.seed)
            return 0 if passed else 1
        except NoDeviceError as error:
            print(error, file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130


if __name__ == "__main__":
    sys.exit(main())
