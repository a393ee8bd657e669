"""The queries over the walker in csrc/core, and the build. They import no other part."""
