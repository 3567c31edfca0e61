"""A Griffe extension that prepares the docstrings for the reference page."""

import re

import griffe

EXAMPLE = re.compile(r"^>>> .*(\n.+)*", re.MULTILINE)
# Members that only the library's other layers call.
INTERNAL = re.compile(r"(Lora|Quantized)\..*|OptimizerState\.(?!inner).*|Derived\.(check|value_from)")


class Reference(griffe.Extension):
    def on_instance(self, *, obj, **_):
        """Fence the examples, as Markdown would read `>>>` as a quotation."""
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_function_instance(self, *, func, **_):
        """Hypothesis passes `draw` itself."""
        if any(decorator.callable_path == "hypothesis.strategies.composite" for decorator in func.decorators):
            del func.parameters["draw"]

    def on_class(self, *, cls, **_):
        for name in list(cls.members):
            if name != "__init__" and (name.startswith("_") or INTERNAL.fullmatch(f"{cls.name}.{name}")):
                cls.del_member(name)

    def on_package(self, *, pkg, **_):
        """Griffe takes a function that is named like its file, such as `lora`, for the file, and leaves it out."""
        for name in pkg.exports:
            if pkg[name].is_alias and pkg[name].is_module:
                pkg[name].target = pkg[name].final_target[name]
