"""Between NumPy and tritonclient's messages."""

import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype


def tensors(arrays):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def parameter(result, name):
    return result.get_response().parameters[name].string_param
