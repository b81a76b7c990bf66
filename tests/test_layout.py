"""A reader finds a thing by its folder, and one name means one class."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("splitserve", "shared", "encoder_service", "decoder_service")
MOST_MODULES = 12


def modules(root):
    """All but the generated stubs."""
    paths = (path for package in PACKAGES for path in (root / package).rglob("*.py"))
    return sorted(path for path in paths if not path.stem.endswith(("_pb2", "_pb2_grpc")))


def crowded_folders(root):
    loose = (path.relative_to(root) for path in modules(root) if path.name != "__init__.py")
    counts = Counter(str(path.parent) for path in loose)
    return {folder: count for folder, count in counts.items() if count > MOST_MODULES}


def shared_class_names(root):
    places = defaultdict(list)
    for path in modules(root):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(root)))
    return {name: paths for name, paths in places.items() if len(paths) > 1}


def test_no_folder_has_more_than_a_dozen_loose_modules():
    assert crowded_folders(ROOT) == {}


def test_no_two_classes_share_a_name():
    assert shared_class_names(ROOT) == {}


def test_a_thirteenth_module_and_a_second_class_of_one_name_are_found(tmp_path):
    (tmp_path / "shared").mkdir()
    for name in ("__init__", "wire_pb2", *"abcdefghijkl"):
        (tmp_path / f"shared/{name}.py").write_text(f"class {name.upper()}: ...")
    assert crowded_folders(tmp_path) == shared_class_names(tmp_path) == {}
    (tmp_path / "shared/m.py").write_text("def make():\n    class A: ...")
    assert crowded_folders(tmp_path) == {"shared": 13}
    assert shared_class_names(tmp_path) == {"A": ["shared/a.py", "shared/m.py"]}
