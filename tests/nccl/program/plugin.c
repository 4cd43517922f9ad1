/* A library for loader.c to find. */
const int nccl_plugin = 1;
