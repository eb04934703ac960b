add_client_code(replay calls.c columns.c end_episode.c fetch.c gather.c gpu_write.c hand_over.c layout.c limits.c
  mix.c read.c resize.c row_count.c slow_path_write.c spec.c spec_agreement.c spec_options.c spill_reader.c
  stored_options.c table.c writer.c
  fields/cells.c fields/ends.c fields/frame_layout.c fields/frame_writer.c fields/packed_reader.c
  fields/packed_writer.c fields/roles.c fields/room.c fields/spilled_blocks.c fields/update.c fields/variable.c
  mirror/draw.c mirror/fetched_rows.c mirror/launches.c mirror/mirror.c mirror/refresh.c mirror/row_layout.c
  priority/nodes.c priority/powers.c priority/priorities.c priority/priority_tree.c
  sample/cursor.c sample/draw_episodes.c sample/draw_linked.c sample/draw_rows.c sample/episode_index.c
  sample/epoch.c sample/future.c sample/returns.c sample/sampler.c sample/selection.c sample/slice_sampler.c)
add_kernels(mirror/refresh.cu)
add_kernels(mirror/pick.cu)
add_kernels(mirror/gather.cu)
add_server_code(replay_server server/records.c server/kind.c server/load.c server/options.c server/snapshot.c
  server/cursors.c server/lost_frames.c server/resize.c server/spilled_records.c server/spiller.c)
# The compiler vectorises a comparison of floats only if it may not trap.
set_source_files_properties(priority/powers.c PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
