"""The paper's checkable claims, each with a computed verdict. docs/audit.md gives the rules."""
