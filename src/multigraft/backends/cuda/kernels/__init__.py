import triton

# Triton 3.6's interpreter reads a loop's bound with int() of a vector, which NumPy 2.4 refuses.
if triton.knobs.runtime.interpret and triton.__version__.startswith("3.6"):
    from triton.runtime import interpreter

    def _patch_tensor(tensor, scope, patch=interpreter._patch_lang_tensor):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = _patch_tensor
