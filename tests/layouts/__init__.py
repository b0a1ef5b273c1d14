"""Other tools' layouts, held against those tools. Heavy packages are imported only by the tests that use them."""
