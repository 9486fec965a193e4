"""Prints a Markdown table for each way in which a run can grow. It draws its own data."""

import torch

from benchmarks.options import add_turn_options, parser_for, positive
from benchmarks.report import print_heading
from benchmarks.scaling import batches, changes, ranks, records
from benchmarks.scaling.data import FAMILIES

PARTS = {"records": records, "batches": batches, "ranks": ranks, "changes": changes}


def main(arguments: list[str] | None = None) -> None:
    """Run the command."""
    parts = [f"{name}: {part.__doc__.strip()}" for name, part in PARTS.items()]
    parser = parser_for("benchmarks.scaling", "\n\n".join([__doc__, *parts]))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--records", type=positive, help="in place of each family's usual number")
    parser.add_argument("--batches", type=positive, default=5000, help="the long run's length")
    parser.add_argument("--ranks", type=positive, default=1024)
    add_turn_options(parser)
    options = parser.parse_args(arguments)

    torch.set_num_threads(1)
    print_heading()
    print(f"Tiny synthetic images, {options.workers} workers, batches of {options.batch_size}.")
    for name in options.parts:
        PARTS[name].report(options)


if __name__ == "__main__":
    main()
