// Translates keyboard events to shortcuts, on any keyboard layout.

/** Return the shortcut of an event, in lower case. Where the layout has no Latin letter or digit, use the key's position. */
export function getShortcut(event) {
  const [, letter, digit] = event.code.match(/^(?:Key([A-Z])|Digit(\d))$/) ?? [];
  const isAscii = /^[ -~]$/.test(event.key);
  if (letter && !isAscii && [...event.key].length <= 2) return letter.toLowerCase();
  if (digit && !event.shiftKey) return digit; // AZERTY has its digits on Shift
  return event.key.toLowerCase();
}

/** Return whether a key that was pressed in a text field ends the input. */
export function isFieldExit(event) {
  return !event.isComposing && (event.key === "Escape" || (event.key === "Enter" && !event.shiftKey));
}
