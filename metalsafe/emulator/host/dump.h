#pragma once

// Makes the plugin print each MPS module that it produces, whole. Only printing changes.
void switch_on_dump(void);
