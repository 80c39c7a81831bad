// Package kernels embeds the CUDA sources, which NVRTC compiles at first use.
//
// Each family of gokern/internal/ops has the folder of its name. common/ is what they share, and is open to users'
// kernels. user/ is what only those need: the C library for a compiler that has none, the probe that reads a signature,
// and the dual numbers that differentiate a formula.
package kernels

import "embed"

// Files holds each source under the name by which it is included.
//
//go:embed */*.cuh
var Files embed.FS
