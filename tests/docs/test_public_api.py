"""Every public name is pinned, and every call that a pinned line allows goes on working.

`public_api.txt` is the first release's list, and never changes. To pin later names and wider
signatures, run this file as a script: it adds them to `added_api/`, which has a file for each name.
"""

import ast
import enum
import inspect
import pathlib
import re
import types

import pytest

import replicax as rx

RELEASED = pathlib.Path(__file__).with_name("public_api.txt")
ADDED = RELEASED.with_name("added_api")
# Users get these from the library, so their constructors are not public.
NEVER_CONSTRUCTED = {
    *("DistributedDataset", "DistributedIterator", "Mirrored", "Partitioner", "RemoteValue"),
    *("ClusterResolver", "ReplicaContext", "Strategy", "StrategyExtended"),
    *("LocalCluster", "Report", "compat.StrategyExtendedV2"),
}


def top_level_names():
    names = {name: getattr(rx, name) for name in rx.__all__}
    for name, module in list(names.items()):
        if isinstance(module, types.ModuleType):
            del names[name]
            names |= {f"{name}.{member}": getattr(module, member) for member in module.__all__}
    return names


def members_of(cls):
    own = [c for c in cls.__mro__ if c.__module__.startswith("replicax")]
    names = {name for c in own for name in (*vars(c), *inspect.get_annotations(c))}
    return {name for name in names if not name.startswith("_")}


def public_objects(inherited=False):
    """Each public name's object. With `inherited`, also the members that a public base lists."""
    found = top_level_names()
    for name, cls in list(found.items()):
        if inspect.isclass(cls):
            bases = [base for base in cls.__mro__[1:] if getattr(rx, base.__name__, None) is base]
            members = members_of(cls).difference(*(() if inherited else map(members_of, bases)))
            found |= {f"{name}.{member}": getattr(cls, member, None) for member in members}
    return found


def is_called(name, value):
    if inspect.isclass(value):
        is_protocol = getattr(value, "_is_protocol", False)
        return not (name in NEVER_CONSTRUCTED or is_protocol or issubclass(value, enum.Enum))
    return inspect.isfunction(value) or inspect.ismethod(value)


def parameters_of(fn):
    return [p for p in inspect.signature(fn).parameters.values() if p.name != "self"]


def line_for(name, value):
    if not is_called(name, value):
        return name
    plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters_of(value)])
    return name + re.sub(r" at 0x\w+", "", str(plain))


def pinned_lines():
    files = [RELEASED, *sorted(ADDED.glob("*.txt"))]
    return [line for file in files for line in file.read_text().splitlines()]


def name_in(line):
    return re.match(r"[\w.]+", line)[0]


def parsed(signature):
    """A signature's text as `ast.arguments`, and the text of each parameter's default or None."""
    source = re.sub(r"<.*?>", lambda match: repr(match[0]), signature)
    args = ast.parse(f"lambda {source[1:-1]}: 0", mode="eval").body.args
    positional = args.posonlyargs + args.args
    values = [None] * (len(positional) - len(args.defaults)) + args.defaults + args.kw_defaults
    pairs = zip(positional + args.kwonlyargs, values)
    return args, {p.arg: value and ast.unparse(value) for p, value in pairs}


def is_compatible(old_signature, new_signature):
    """Whether each call of the old signature means the same under the new one."""
    (old, old_defaults), (new, new_defaults) = parsed(old_signature), parsed(new_signature)
    before, now = ([p.arg for p in x.posonlyargs + x.args] for x in (old, new))
    by_name_before, by_name_now = ({p.arg for p in x.args + x.kwonlyargs} for x in (old, new))
    return bool(
        now[: len(before)] == before
        and by_name_before <= by_name_now
        and (not old.vararg or (new.vararg and now == before))
        and (not old.kwarg or new.kwarg)
        and all(value in (None, new_defaults[name]) for name, value in old_defaults.items())
        and all(value for name, value in new_defaults.items() if name not in old_defaults)
    )


def holds(line, present):
    name = name_in(line)
    rest = line.removeprefix(name)
    if name not in present:
        return False
    if rest.startswith(" is a "):
        return issubclass(present[name], present[rest.removeprefix(" is a ")])
    signature = line_for(name, present[name]).removeprefix(name)
    return is_compatible(rest, signature) if rest and signature else rest == signature


def test_every_pinned_line_holds():
    present = public_objects(inherited=True)
    assert len(RELEASED.read_text().splitlines()) == 302
    assert [line for line in pinned_lines() if not holds(line, present)] == []


def test_every_public_name_is_pinned():
    assert sorted(set(public_objects()) - set(map(name_in, pinned_lines()))) == [], __doc__


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("(a, b=1, *, c=2)", True),
        ("(a, b=1, d=0, *, c=2, e=None)", True),
        ("(a=0, b=1, c=2, *args, **kwargs)", True),
        ("(a, *, c=2)", False),
        ("(a, b=1)", False),
        ("(a, d=0, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, /, b=1, *, c=2)", False),
        ("(a, b, *, c=2)", False),
        ("(a, b=0, *, c=2)", False),
        ("(a, b=1, *, c=2, d)", False),
        ("(x, b=1, *, c=2)", False),
    ],
)
def test_a_signature_may_only_grow(new, fits):
    assert is_compatible("(a, b=1, *, c=2)", new) == fits


def test_variadic_parameters_must_stay():
    for new in "(*args)", "(**kwargs)", "(a=0, *args, **kwargs)":
        assert not is_compatible("(*args, **kwargs)", new)


def test_the_released_deep_paths_import():
    from replicax.coordinator.local_cluster import LocalCluster
    from replicax.explanation.report import Report

    assert (LocalCluster, Report) == (rx.LocalCluster, rx.Report)


def undocumented(name, value):
    """What the docstring of a public function, method, class or property lacks."""
    text = inspect.getdoc(value) or ""
    if not is_called(name, value):
        return ["a docstring"] * (isinstance(value, property) and not text)
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.MULTILINE)
    entries = re.findall(r"^    \**(\w+):", section[1] if section else "", re.MULTILINE)
    lacks = [p.name for p in parameters_of(value) if p.name not in entries]
    result = inspect.signature(value).return_annotation
    has_result = not inspect.isclass(value) and result not in (None, "None")
    if has_result and not re.search(r"\A(Returns|Yields) |^(Returns|Yields):", text, re.MULTILINE):
        lacks.append("Returns")
    return lacks if text else ["a docstring"]


def test_docstrings_have_args_and_returns():
    """A summary that starts with "Returns" stands for that section, as in Google's style."""
    found = {name: undocumented(name, value) for name, value in public_objects().items()}
    assert {name: lacks for name, lacks in found.items() if lacks} == {}


if __name__ == "__main__":
    ADDED.mkdir(exist_ok=True)
    pinned, tops = set(pinned_lines()), top_level_names()
    for name, value in sorted(public_objects().items()):
        if (line := line_for(name, value)) not in pinned:
            top = name if name in tops else name.rpartition(".")[0]
            with (ADDED / f"{top}.txt").open("a") as file:
                print(line, file=file)
