"""The imports between the library's folders run one way."""

import graphlib
import re

from tests.helpers import ROOT


def test_no_folders_import_each_other():
    source, imports = ROOT / "adablock_optax" / "_src", {}
    for path in source.rglob("*.py"):
        own = path.relative_to(source).parts[0].removesuffix(".py")
        found = re.findall(r"^\s*from adablock_optax\._src(?:\.| import )(\w+)", path.read_text("utf-8"), flags=re.M)
        imports.setdefault(own, set()).update(set(found) - {own})
    order = list(graphlib.TopologicalSorter(imports).static_order())  # It raises on a cycle, and names the folders.
    assert order.index("axes") < order.index("rotation") < order.index("aliases")
