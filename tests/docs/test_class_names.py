import ast
import collections
import pathlib

import replicax

SOURCE = pathlib.Path(replicax.__file__).parent


def test_no_two_classes_share_a_name():
    """A leading underscore makes no difference to a reader, or to a search."""
    files = collections.defaultdict(list)
    for path in sorted(SOURCE.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                files[node.name.lstrip("_")].append(str(path.relative_to(SOURCE)))
    assert "Strategy" in files
    assert {name: paths for name, paths in files.items() if len(paths) > 1} == {}
