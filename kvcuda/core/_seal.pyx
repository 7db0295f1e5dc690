"""Closes the two ways in which Python makes an object without running its constructor.

`X.__new__(X)` would give a Cython object whose fields are all None or NULL, and whose methods
crash. A copy would give two objects that each own the same blocks, memory or thread. Both are
refused where the object would be made, so no method needs a check, and no call is slower.
"""

import sys
from dataclasses import is_dataclass
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType

from cpython.type cimport PyType_Modified


cdef extern from "Python.h":
    ctypedef struct TypeObject "PyTypeObject":
        void* tp_new
        void* tp_dict

    object as_method "PyInstanceMethod_New"(function)


def seal(str package):
    """Guard the Cython classes that a package has imported, and its public classes."""
    for name in list(sys.modules):
        if name.startswith(f"{package}."):
            module = sys.modules[name]
            if isinstance(module.__loader__, ExtensionFileLoader):
                for cls in classes_in(module):
                    if cls.__module__ == name:
                        require_constructor(cls)
    for cls in classes_in(sys.modules[package]):
        if not is_value(cls):
            set_member(cls, "__reduce__", as_method(refuse_copy))


cdef list classes_in(module):
    return [member for member in vars(module).values() if isinstance(member, type)]


cdef bint is_value(cls) except -1:
    """Whether a class is plain data, or defines how it is pickled."""
    if is_dataclass(cls) or issubclass(cls, tuple):
        return True
    return cls.__reduce__ is not object.__reduce__ or cls.__getstate__ is not object.__getstate__


cdef int set_member(cls, str name, member) except -1:
    """Unlike `setattr`, this works on a Cython class, and leaves its C slots as they are."""
    (<dict>(<TypeObject*><void*>cls).tp_dict)[name] = member
    PyType_Modified(cls)
    return 0


def require_constructor(base):
    """Make `base.__new__` raise. `base(...)`, and `__new__` in Cython code, use the C slot."""
    allocate = vars(base).get("__new__")
    if not isinstance(allocate, BuiltinFunctionType):  # It is inherited, or guarded already.
        return

    def guard(type cls not None, /, *args, **kwargs):
        if (<TypeObject*><void*>cls).tp_new == (<TypeObject*><void*>base).tp_new:
            raise TypeError(f"{cls.__name__}.__new__ would give an object that is not initialised")
        return allocate(cls, *args, **kwargs)  # Python subclasses are constructed through here.

    set_member(base, "__new__", staticmethod(guard))


def refuse_copy(handle):
    raise TypeError(
        f"a {type(handle).__name__} cannot be copied or pickled: both would share its state"
    )
