# LLaVA-style conversations with their pictures and videos. It needs no model. See docs/conversation.md.
# From the repository's root, `mm-assets demo --task conversation --no-build` draws the source into demo-conversation/.
name: demo_conversation
task: conversation
source:
  path: ../demo-conversation/source/conversations.json
  # For LLaVA's own data; leave `key` out, since its ids repeat:
  #   path: /data/llava/llava_v1_5_mix665k.json    # or SteerLM's .jsonl
  #   root: /data/llava/images                     # a folder, a tar or a zip
output: ../demo-conversation/out
samples_per_shard: 16            # some thousands for a real dataset
validation: 0.1                  # all conversations about one picture are in one split
