set(KERNELSERVE_PYTHON ${KERNELSERVE_ROOT}/.venv/bin/python CACHE STRING
  "The interpreter for the Python package's tests, which has scripts/test-requirements.txt")

function(kernelserve_python_test name)
  add_test(NAME Python.${name} COMMAND ${KERNELSERVE_PYTHON} -m pytest -q ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  # pytest exits with 5 when a missing module has skipped every test.
  set_tests_properties(Python.${name} PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 5
    ENVIRONMENT KERNELSERVE_PROGRAM=$<TARGET_FILE:kernelserve>)
endfunction()

function(kernelserve_torch_test name)
  # `scripts/setup.sh torch` makes this interpreter.
  if(EXISTS ${KERNELSERVE_ROOT}/.venv/torch/bin/python)
    set(KERNELSERVE_PYTHON ${KERNELSERVE_ROOT}/.venv/torch/bin/python)
  endif()
  kernelserve_python_test(${name} ${ARGN})
endfunction()

kernelserve_python_test(Package --ignore-glob=test_torch_*.py)
file(GLOB torch_tests CONFIGURE_DEPENDS test_torch_*.py)
kernelserve_torch_test(PyTorch ${torch_tests})
