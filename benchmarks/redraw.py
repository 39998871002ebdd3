"""Redraws every plot in docs/figures, and every table in the manual and the README, from the result files."""

import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import cli, results
from benchmarks.render import figures, overview, tables


def filled(page: Path, by_name: Mapping[str, tables.Table]) -> str:
    """The page's text, with what stands between each `<!-- table: NAME -->` and `<!-- end -->` written afresh."""

    def replacement(match: re.Match[str]) -> str:
        if match[1] not in by_name:
            raise SystemExit(f"{page} shows the table '{match[1]}', which no result file has.")
        return f"<!-- table: {match[1]} -->\n\n{tables.markdown(by_name[match[1]])}\n\n<!-- end -->"

    return re.sub(r"<!-- table: (.+?) -->.*?<!-- end -->", replacement, page.read_text("utf-8"), flags=re.S)


if __name__ == "__main__":
    parser = cli.parser(__doc__, reads_data=False)
    parser.add_argument("--docs", type=Path, default=results.FOLDER.parents[1] / "docs", help="beside the README")
    args = parser.parse_args()
    measured = {path.stem: results.read(path) for path in sorted(args.results.glob("*.json"))}
    all_tables, all_figures = overview.tables(measured), overview.figures(measured)
    for result in measured.values():
        all_tables |= tables.of(result)
        all_figures |= figures.of(result)
    for name, panels in all_figures.items():
        figures.draw(panels, args.docs / "figures" / f"{name.replace(' ', '-')}.png")
    for page in [*args.docs.rglob("*.md"), *args.docs.parent.glob("README.md")]:
        page.write_text(filled(page, all_tables), "utf-8")
