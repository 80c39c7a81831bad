package jit

import (
	"encoding/json"
	"slices"
	"strings"
)

// Unit is source that a user wrote.
type Unit struct {
	Source
	Options  []string // NVRTC's, which override ours
	Includes []string // folders of the toolkit's headers
}

// Build compiles a unit, and finds the symbols of the kernels that the expressions name. The unit may include
// the built-in headers, the C library and files on disk; the cache notices a change in any of those.
func (c *Compiler) Build(u Unit, expressions []string) (b Binary, err error) {
	j := job{Source: u.Source, file: u.File(), headers: userHeaders(), expressions: expressions}
	j.options = slices.DeleteFunc(c.baseOptions(), func(o string) bool { return o == lineInformation && u.HasLines() })
	j.options = slices.DeleteFunc(slices.Concat(j.options, u.Options, []string{"-I."}), isFastCompile)
	if !u.sets("-arch", "--gpu-architecture") {
		j.options = append(j.options, c.target())
	}
	if !u.sets("-std", "--std") {
		j.options = append(j.options, "--std=c++17")
	}
	for _, folder := range u.Includes {
		j.options = append(j.options, "-I"+folder)
	}
	files, known := includedFiles(u.Text, includeFolders(j.options))
	if c.Profile {
		j = c.onDisk(j)
	}
	if !known || u.sets("-include", "--pre-include") {
		return c.NVRTC.compile(j)
	}
	entry, err := c.Cache.remember(c.key(j, files), func() ([]byte, error) {
		b, err := c.NVRTC.compile(j)
		if err != nil {
			return nil, err
		}
		return json.Marshal(b)
	})
	if err == nil {
		err = json.Unmarshal(entry, &b)
	}
	return b, err
}

// isFastCompile reports whether an option trades code for compile time. NVRTC 13.0 keeps some of that for every later program
// of the process, whose kernels would then be cached under the keys of fully optimised ones.
func isFastCompile(option string) bool {
	return strings.HasPrefix(option, "--Ofast-compile=") || strings.HasPrefix(option, "-Ofc=")
}

// File returns the name by which messages and line information know the unit.
func (u Unit) File() string { return u.Name + ".cu" }

// HasLines reports whether the unit's own options ask for line information.
func (u Unit) HasLines() bool { return u.sets("-lineinfo", lineInformation, "-G", "--device-debug") }

func (u Unit) sets(flags ...string) bool {
	return slices.ContainsFunc(u.Options, func(option string) bool {
		flag, _, _ := strings.Cut(strings.Replace(option, " ", "=", 1), "=")
		return slices.Contains(flags, flag)
	})
}

// includeFolders returns the folders that options name, in any of NVRTC's spellings.
func includeFolders(options []string) (folders []string) {
	for i, option := range options {
		for _, flag := range []string{"-I", "--include-path"} {
			folder, found := strings.CutPrefix(option, flag)
			if found && folder == "" && i+1 < len(options) {
				folder = options[i+1]
			}
			if found {
				folders = append(folders, strings.TrimLeft(folder, "= "))
			}
		}
	}
	return folders
}
