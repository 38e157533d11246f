"""The colours and fonts of every picture.

A picture brings its own background, so it reads the same in light and dark themes.
"""

from .canvas import Font

PAPER, LANE, RULE, INK, FAINT = "#ffffff", "#eef1f5", "#c9cfd8", "#1b2230", "#566072"
BLUE, SKY, RED, PINK, GREY = "#2563b8", "#dfebfc", "#b3161b", "#fdeceb", "#8b96a8"
TITLE, HEADING, BODY, SMALL = Font(16, bold=True), Font(13, bold=True), Font(13), Font(11)
CODE, BOLD_CODE, SMALL_CODE = Font(12, mono=True), Font(12, True, True), Font(11, mono=True)
MARGIN = 16
