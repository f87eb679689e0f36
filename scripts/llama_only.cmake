# The binding forces llama.cpp's `common` library on, and never loads it. A plain variable hides that
# cache entry, which saves minutes of compiling.
set(LLAMA_BUILD_COMMON OFF)
