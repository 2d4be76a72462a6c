"""What every other package stands on: batches, errors, trees, tensor types and small tools."""

# The modules that other packages may import.
_OFFERS = """
    _batch _checks _cython _dtypes _entries _errors _heap _inner_pass _kernels _locks _loop_hooks
    _new_pass _nulls _offsets _own_code _per_process _progress_bar _pulse _stored_folder _subclasses
    _tensors _torch_worker _tree _versions
"""
