set(KERNELSERVE_PYTHON ${KERNELSERVE_ROOT}/.venv/bin/python CACHE STRING
  "The interpreter for the Python package's tests, which has scripts/test-requirements.txt")

function(kernelserve_python_test name)
  add_test(NAME Python.${name} COMMAND ${KERNELSERVE_PYTHON} -m pytest -q ${ARGN}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  # pytest exits with 5 when a missing module has skipped every test.
  set_tests_properties(Python.${name} PROPERTIES TIMEOUT 300 SKIP_RETURN_CODE 5
    ENVIRONMENT KERNELSERVE_PROGRAM=$<TARGET_FILE:kernelserve>)
endfunction()

kernelserve_python_test(Package --ignore=test_torch.py)
kernelserve_python_test(PyTorch test_torch.py)
