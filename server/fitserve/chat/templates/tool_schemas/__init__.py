"""Gets a tool's whole schema into the prompt, under templates that print only parts of one."""
