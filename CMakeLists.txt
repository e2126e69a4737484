cmake_minimum_required(VERSION 3.18...4.0)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(vmmem VERSION ${version} LANGUAGES C)

set(VMMEM_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
option(VMMEM_ASSERTIONS "Check internal contracts at run time; sanitizer builds always do" OFF)
option(VMMEM_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
  message(FATAL_ERROR "vmmem runs on 64-bit Linux only")
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra $<$<BOOL:${VMMEM_WERROR}>:-Werror>)

if(VMMEM_ASSERTIONS OR VMMEM_SANITIZE)
  add_compile_definitions(VMMEM_ASSERTIONS)
endif()
if(VMMEM_SANITIZE)
  add_compile_options(-fsanitize=${VMMEM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=${VMMEM_SANITIZE})
endif()

# The allocation path crosses several small files.
include(CheckIPOSupported)
if(NOT VMMEM_SANITIZE)
  check_ipo_supported(RESULT have_ipo)
endif()
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION_RELEASE ${have_ipo})

if(SKBUILD)
  set(library_dir vmmem/native)
  set(include_dir vmmem/native/include)
  set(package_dir vmmem/native/cmake)
  # A wheel cannot hold a symbolic link.
  set(namelink NAMELINK_SKIP)
else()
  include(GNUInstallDirs)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir ${CMAKE_INSTALL_INCLUDEDIR})
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/vmmem)
endif()

set(native ${PROJECT_SOURCE_DIR}/vmmem/native)
file(STRINGS ${native}/layers.txt layers REGEX "^[a-z]")
string(REPLACE " " ";" layers "${layers}")
list(TRANSFORM layers REPLACE "(.+)" "${native}/\\1/*.c")
file(GLOB library_sources CONFIGURE_DEPENDS ${layers})
file(STRINGS ${native}/include/vmmem.h abi_line REGEX "define VMMEM_ABI_VERSION")
string(REGEX MATCH "[0-9]+" abi_version "${abi_line}")

find_package(Threads REQUIRED)
add_library(vmmem SHARED ${library_sources})
add_library(vmmem::vmmem ALIAS vmmem)
set_target_properties(vmmem PROPERTIES SOVERSION ${abi_version})
target_include_directories(vmmem
  PUBLIC $<BUILD_INTERFACE:${native}/include> $<INSTALL_INTERFACE:${include_dir}>
  PRIVATE ${native})
target_compile_definitions(vmmem PRIVATE _GNU_SOURCE VMMEM_VERSION="${PROJECT_VERSION}")
target_compile_options(vmmem PRIVATE -fno-semantic-interposition -fno-plt)
target_link_libraries(vmmem PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
# nodelete: threads run the library's destructors when they exit, even after a dlclose.
target_link_options(vmmem PRIVATE
  "LINKER:--version-script=${native}/exports.map,-z,nodelete,-Bsymbolic-functions")

# A library for LD_PRELOAD, made of one folder and any further sources. It finds libvmmem beside it.
function(add_preloaded_library name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${native}/${folder}/*.c)
  add_library(${name} SHARED ${sources} ${ARGN})
  target_include_directories(${name} PRIVATE ${native})
  target_compile_definitions(${name} PRIVATE _GNU_SOURCE)
  # The compiler must not turn the code of one malloc function into a call of another. Nor may a
  # sanitizer check it, because it runs while that starts.
  target_compile_options(${name} PRIVATE -fno-builtin -fno-plt -fno-sanitize=all)
  target_link_libraries(${name} PRIVATE vmmem Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${name} PRIVATE "LINKER:-z,now,-z,nodelete")
  set_target_properties(${name} PROPERTIES INSTALL_RPATH "$ORIGIN")
endfunction()

add_preloaded_library(vmmem_malloc preload)
set_target_properties(vmmem_malloc PROPERTIES EXPORT_NAME malloc)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(vmmemConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS vmmem EXPORT vmmem LIBRARY DESTINATION ${library_dir} ${namelink})
install(TARGETS vmmem_malloc EXPORT vmmem LIBRARY DESTINATION ${library_dir})
install(DIRECTORY ${native}/include/ DESTINATION ${include_dir})
install(EXPORT vmmem FILE vmmemConfig.cmake NAMESPACE vmmem:: DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/vmmemConfigVersion.cmake DESTINATION ${package_dir})

if(SKBUILD)
  # One build for the stable ABI serves every Python that has the GIL. Free-threaded Python has no
  # stable ABI, so there scikit-build-core names no component, and the build is for that version.
  if(SKBUILD_SABI_COMPONENT)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
    set(stable_abi USE_SABI 3.11)
    set(python_headers Python::SABIModule)
  else()
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
    set(python_headers Python::Module)
  endif()
  file(GLOB extension_sources CONFIGURE_DEPENDS ${native}/extension/*.c)
  Python_add_library(_ext MODULE ${stable_abi} WITH_SOABI ${extension_sources})
  target_include_directories(_ext PRIVATE ${native})
  target_compile_options(_ext PRIVATE -fno-plt)
  target_link_libraries(_ext PRIVATE vmmem ${CMAKE_DL_LIBS})
  set_target_properties(_ext PROPERTIES INSTALL_RPATH "$ORIGIN")

  enable_language(CXX)
  file(GLOB hook_sources CONFIGURE_DEPENDS ${native}/hooks/*.c ${native}/hooks/*.cpp)
  add_library(vmmem_hooks MODULE ${hook_sources})
  set_target_properties(vmmem_hooks PROPERTIES INSTALL_RPATH "$ORIGIN" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(vmmem_hooks PRIVATE cxx_std_14)
  target_compile_definitions(vmmem_hooks PRIVATE $<$<BOOL:${stable_abi}>:Py_LIMITED_API=0x030b0000>)
  target_compile_options(vmmem_hooks PRIVATE -fno-plt)
  target_include_directories(vmmem_hooks PRIVATE ${native})
  target_link_libraries(vmmem_hooks PRIVATE vmmem ${python_headers} ${CMAKE_DL_LIBS})

  file(GLOB planner_sources CONFIGURE_DEPENDS ${native}/planner/*.c)
  add_library(vmmem_planner MODULE ${planner_sources})
  target_compile_definitions(vmmem_planner PRIVATE _GNU_SOURCE)
  target_include_directories(vmmem_planner PRIVATE ${native})
  target_link_libraries(vmmem_planner PRIVATE Threads::Threads m)

  add_preloaded_library(vmmem_run run ${native}/support/system_files.c)

  install(TARGETS _ext vmmem_hooks vmmem_planner vmmem_run LIBRARY DESTINATION ${library_dir})
endif()
