"""Prints Markdown tables on remote data and many tars. The server is HTTP on loopback."""

import torch

from benchmarks.clusters import plans, reading, setups
from benchmarks.options import add_photos, parser_for, positive
from benchmarks.report import print_heading

PARTS = {"reading": reading, "setups": setups, "plans": plans}


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parts = [f"{name}: {part.__doc__.strip()}" for name, part in PARTS.items()]
    parser = parser_for("benchmarks.clusters", "\n\n".join([__doc__, *parts]))
    add_photos(parser)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--latency", type=float, default=0.03, help="seconds for each request")
    parser.add_argument("--batch-sizes", nargs="+", type=positive, default=[32, 16, 4])
    parser.add_argument("--rows", type=positive, default=1600, help="photos to serve")
    parser.add_argument("--tables", type=positive, default=1000, help="TSVs in the manifest")
    parser.add_argument("--tars", type=positive, default=100_000, help="tars in the plan")
    parser.add_argument("--rounds", type=positive, default=3, help="turns to take the median of")
    parser.add_argument("--seconds", type=float, default=3, help="the least length of a turn")
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading("fsspec", "aiohttp")
    print(f"{1000 * options.latency:g} ms for each request.")
    for name in options.parts:
        PARTS[name].report(options)


if __name__ == "__main__":
    main()
