"""The explorer: one self-contained page that steps through schedules. Python makes its data; scripts draw it."""
