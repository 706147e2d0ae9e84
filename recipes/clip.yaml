# Pictures and captions for CLIP. It needs no model. See docs/clip.md.
# From the repository's root, `mm-assets demo --task clip --no-build` draws the source into demo-clip/.
name: demo_clip
task: clip
source:
  path: ../demo-clip/source/rows.csv
  key: id
  # For a table of links, as LAION's are:
  #   path: /data/laion/*.parquet
  #   media: URL
  #   caption: TEXT
  # For img2dataset's output, `path` alone: the folder of its tars.
output: ../demo-clip/out
samples_per_shard: 16            # 10000 is usual for a real dataset
validation: 0.1
media:
  short_side: 224                # smaller pictures are not enlarged
# max_rejected: 0.5              # an old table has many dead links
# filters:
#   min_side: 200
#   aspect_ratio: [0.33, 3]
