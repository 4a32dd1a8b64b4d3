"""Programs that make the manual. They are no part of the package."""
