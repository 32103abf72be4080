"""Scripts that generate pages of the manual. They are not part of the installed package."""
