"""Each family in small, written as its published checkpoints are.

Sizes shrink, and what is awkward stays: head ratios, head sizes that are no power of two or not
the hidden size's share, windows, rotary sections, and which layers do what.
"""

from tests.support.recipes import gemma, internvl, llama, qwen

# By `model_type`, and after a hyphen what sets a second recipe apart.
RECIPES = llama.RECIPES | qwen.RECIPES | internvl.RECIPES | gemma.RECIPES
