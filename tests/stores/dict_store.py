"""A shared store in a dict, whose faults a test chooses."""


class DictStore:
    """`faults[method]` runs before each call of that method. `calls` lists them with their keys."""

    def __init__(self, values=()):
        self.values, self.faults, self.calls = dict(values), {}, []

    def contains(self, keys):
        self._enter("contains", keys)
        return [key in self.values for key in keys]

    def load(self, keys, buffers):
        self._enter("load", keys)
        values = list(map(self.values.get, keys))
        for value, buffer in zip(values, buffers, strict=True):
            buffer.data[: len(value or b"")] = value or b""
        return [-1 if value is None else len(value) for value in values]

    def save(self, keys, buffers):
        self._enter("save", keys)
        self.values.update(zip(keys, map(bytes, buffers), strict=True))

    def count(self, method):
        """The keys that its calls have named."""
        return sum(len(keys) for name, keys in self.calls if name == method)

    def _enter(self, method, keys):
        self.calls.append((method, keys))
        self.faults.get(method, int)()
