"""Drawing, HTML and wording that know nothing of what they show."""
