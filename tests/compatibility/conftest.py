def pytest_addoption(parser):
    parser.addoption("--record", action="store_true", help="add what is new to interface.txt")
