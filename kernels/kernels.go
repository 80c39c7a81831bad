// Package kernels embeds the CUDA sources, which NVRTC compiles at first use.
package kernels

import "embed"

// Files holds each source under the name by which it is included.
//
//go:embed *.cuh common/*.cuh
var Files embed.FS

// User holds what only users' kernels need: the C library for a compiler that has none, and the probe that
// reads a kernel's signature.
//
//go:embed user/*.cuh
var User embed.FS
