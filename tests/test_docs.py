"""The README and the manual say what the program does."""

from scripts import config_page


def test_the_config_page_is_current():
    assert config_page.PAGE.read_text("utf-8") == config_page.page(), "Run `make docs`."
