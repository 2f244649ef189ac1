"""No public name or signature is dropped or changed by accident.

After a deliberate change, or to pin new names, run this file as a script.
"""

import enum
import inspect
import pathlib
import types

import replicax as rx

PINNED = pathlib.Path(__file__).with_name("public_api.txt")
# Users get these from the library, so their constructors are not public.
NEVER_CONSTRUCTED = {
    *("DistributedDataset", "DistributedIterator", "Mirrored", "Partitioner", "RemoteValue"),
    *("ClusterResolver", "ReplicaContext", "Strategy", "StrategyExtended"),
    "compat.StrategyExtendedV2",
}


def signature(fn):
    parameters = inspect.signature(fn).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return str(inspect.Signature(plain))


def describe_class(name, cls):
    is_made = name not in NEVER_CONSTRUCTED and not issubclass(cls, enum.Enum)
    yield name + (signature(cls) if is_made else "")
    bases = [base for base in cls.__mro__[1:] if getattr(rx, base.__name__, None) is base]
    if bases:
        yield f"{name} is a {bases[0].__name__}"
    own = [c for c in cls.__mro__ if c.__module__.startswith("replicax") and c not in bases]
    members = {m for c in own for m in (*vars(c), *getattr(c, "__annotations__", ()))}
    for member in sorted(m for m in members if not m.startswith("_")):
        value = getattr(cls, member, None)
        yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def public_api():
    names = {k: v for k, v in inspect.getmembers(rx) if not isinstance(v, types.ModuleType)}
    for module in ("collective_ops", "compat"):
        held = getattr(rx, module)
        names |= {f"{module}.{name}": getattr(held, name) for name in held.__all__}
    for name, value in sorted(names.items()):
        if inspect.isclass(value):
            yield from describe_class(name, value)
        elif not name.startswith("_"):
            yield name + signature(value)


def test_every_pinned_name_and_signature_is_still_there():
    pinned, present = PINNED.read_text().splitlines(), set(public_api())
    assert len(pinned) > 100
    assert [line for line in pinned if line not in present] == [], __doc__


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_api()))
