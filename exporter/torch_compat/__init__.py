"""torch's private APIs, and the replacing of attributes."""
