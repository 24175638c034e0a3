"""The image viewer that the report and `review` share: zoom, pan and boxes, by mouse, keyboard or touch.

viewer.js is one JavaScript module with no imports, so a page can import it, or inline it at the top of its own
`<script type="module">`.
"""

from pathlib import Path

SCRIPT_PATH = Path(__file__).with_name("viewer.js")
STYLE_PATH = Path(__file__).with_name("viewer.css")
CAMERA_SCRIPT_PATH = Path(__file__).with_name("cameras.js")
CAMERA_STYLE_PATH = Path(__file__).with_name("cameras.css")
