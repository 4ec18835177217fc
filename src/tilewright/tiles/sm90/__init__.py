"""Parts of the Hopper mainloop: warp roles, mbarrier pipelines, TMA loads and stores, and wgmma."""
