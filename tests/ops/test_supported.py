from tests.ops.supported import PAGE, page


def test_the_page_of_what_is_supported_is_current():
    assert PAGE.read_text() == page(), "Rewrite it with: python -m tests.ops.supported"
