"""Renders Markdown on a terminal as it arrives.

Output only ever grows, and the cursor never moves up. So a reply can be longer than the screen, and neither
resizing the window nor typing ahead can garble what has been shown.
"""
