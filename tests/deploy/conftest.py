from tests.service.conftest import expected, library, tiny  # noqa: F401
