// Package kernels embeds the CUDA sources, which NVRTC compiles at first use.
package kernels

import "embed"

// Files holds each source under the name by which it is included.
//
//go:embed *.cuh common/*.cuh
var Files embed.FS
