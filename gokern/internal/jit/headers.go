package jit

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"gokern/kernels"
)

// headerSet is the headers that the compiler is given in memory.
type headerSet struct {
	names, texts []string
	digest       string
}

func (h *headerSet) add(name, text string) {
	h.names, h.texts = append(h.names, name), append(h.texts, text)
}

func (h *headerSet) embed(files fs.ReadFileFS) *headerSet {
	// Reading an embedded file system cannot fail.
	_ = fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, _ error) error {
		if !entry.IsDir() {
			text, _ := files.ReadFile(name)
			h.add(name, string(text))
		}
		return nil
	})
	h.digest = digest(slices.Concat(h.names, h.texts))
	return h
}

// reachedFrom returns the headers that a text includes, directly or not, so that its cubin outlives changes to the rest.
// Each must be named in quotes, by its whole path.
func (h *headerSet) reachedFrom(text string) *headerSet {
	reached := new(headerSet)
	for texts := []string{text}; len(texts) > 0; texts = texts[1:] {
		for _, rest := range strings.Split(texts[0], `#include "`)[1:] {
			name, _, _ := strings.Cut(rest, `"`)
			if i := slices.Index(h.names, name); i >= 0 && !slices.Contains(reached.names, name) {
				reached.add(name, h.texts[i])
				texts = append(texts, h.texts[i])
			}
		}
	}
	reached.digest = digest(slices.Concat(reached.names, reached.texts))
	return reached
}

var builtinHeaders = sync.OnceValue(func() *headerSet { return new(headerSet).embed(kernels.Files) })

var userHeaders = sync.OnceValue(func() *headerSet {
	h := new(headerSet)
	for _, name := range strings.Fields("assert float inttypes limits math stdbool stddef stdint stdio stdlib string time") {
		h.add(name+".h", `#include "user/libc.cuh"`)
		h.add("c"+name, `#include "user/libc.cuh"`)
	}
	// NVRTC has the device side of these built in, and their host side is of no use to it.
	for _, name := range strings.Fields("cuda.h cuda_runtime.h device_launch_parameters.h algorithm iostream") {
		h.add(name, `#include "user/libc.cuh"`)
	}
	h.add("limits", `#include "user/traits.cuh"`)
	h.add("type_traits", `#include "user/traits.cuh"`)
	return h.embed(kernels.Files)
})

// onDisk returns the job with line information that points into the cache's folder. If the sources cannot be
// kept there in private, the lines still have their numbers.
func (c *Compiler) onDisk(j job) job {
	j.options = append(slices.Clip(j.options), lineInformation)
	folder := filepath.Join("sources", j.headers.digest[:16])
	file := filepath.Join(folder, digest([]string{j.Text})[:16], j.file)
	files := map[string]string{file: j.Text}
	for i, name := range j.headers.names {
		files[filepath.Join(folder, name)] = j.headers.texts[i]
	}
	for name, text := range files {
		if !c.Cache.keepSource(name, text) {
			return j
		}
	}
	folder, file = filepath.Join(string(c.Cache), folder), filepath.Join(string(c.Cache), file)
	j.file, j.headers, j.options = file, new(headerSet), append([]string{"-I" + folder}, j.options...)
	return j
}

var includeLine = regexp.MustCompile(`(?m)^\x{FEFF}?[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:[<"]([^>"\n]+)[>"]|(\w))`)

// includedFiles returns a digest of each file on disk that text could include, directly or not, whatever the
// conditions round the directives. It reports false if a macro names one, since that cannot be followed.
func includedFiles(text string, folders []string) (string, bool) {
	var parts []string
	seen, known := map[string]bool{}, true
	var follow func(text, beside string)
	follow = func(text, beside string) {
		for _, match := range includeLine.FindAllStringSubmatch(text, -1) {
			known = known && match[2] == ""
			for _, folder := range append([]string{beside}, folders...) {
				path := match[1]
				if !filepath.IsAbs(path) {
					path = filepath.Join(folder, path)
				}
				if seen[path] || !known {
					continue
				}
				seen[path] = true
				if file, err := os.Stat(path); err == nil && file.Mode().IsRegular() {
					contents, _ := os.ReadFile(path) // the compiler reports a file that cannot be read
					parts = append(parts, path, digest([]string{string(contents)}))
					follow(string(contents), filepath.Dir(path))
				}
			}
		}
	}
	follow(text, ".")
	return digest(parts), known
}
