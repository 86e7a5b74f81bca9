"""Save and load the checkpoints of a sharded module, without gathering the model on any rank.

manager.py is the entry point. task.py turns an error on one rank into the same error on all ranks.

A save:
1. save.py runs the steps. pickling.py finds the tensors, and pickles rank 0's dictionary without their bytes.
2. For a background save, async_save.py copies the local shards to host memory, and runs the rest on a thread.
3. sources.py says which rank holds which bytes, and sends them to rank 0 if a rank cannot write them itself.
4. zip_format.py writes one torch.save file, or dcp_format.py writes a torch.distributed.checkpoint folder. Both take
   the zip headers from zip_layout.py.
5. disk.py renames the temporary file or folder to its final path, and folders.py removes a folder's old data files.
   filesystem.py handles URLs, and mounts.py knows which file systems allow several writers.

A load:
1. load.py runs the steps, on the files of open_files.py. index.py finds where each storage is, in either format.
   foreign.py takes the place of index.py and reader.py for a folder that another strategy has written.
2. reader.py verifies the checksums, with each rank reading a share of the bytes.
3. lazy.py unpickles the dictionary. Tensors stay in the file if metadata_unpickler.py shows that this is safe.
4. restore.py loads the module and the optimizers. Each rank reads only its local shards, or gets them from
   read_server.py on rank 0.
5. module_snapshot.py detects parameters that the load has added or replaced, so that the module is sharded again.

export.py converts a checkpoint to a safetensors file, in a single process.
"""
